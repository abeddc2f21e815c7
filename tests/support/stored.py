"""Searching all that a deployment has stored."""

import asyncio
import subprocess

from turngate.isolation.programs import programs


async def everything_stored(app, workflow_ids, account_id=None):
    """A dump of Postgres, the account's objects with their headers, and the workflows' histories."""
    command = [programs() / "pg_dump", app.env["TURNGATE_DATABASE_URL"]]
    dump = (
        await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    ).stdout
    s3, bucket = app.node.bucket._client, app.node.bucket.name
    pages = s3.get_paginator("list_objects_v2").paginate(
        Bucket=bucket, Prefix=f"artifacts/{account_id or app.account_id}/"
    )
    listed = [each for page in pages for each in page.get("Contents", ())]
    objects = [s3.get_object(Bucket=bucket, Key=each["Key"]) for each in listed]
    histories = [
        await app.node.temporal.get_workflow_handle(w).fetch_history() for w in workflow_ids
    ]
    return {
        "Postgres": dump,
        "S3": b"".join(each["Body"].read() + repr(each).encode() for each in objects),
        "Temporal": b"".join(event.SerializeToString() for h in histories for event in h.events),
    }


def places_of(text, stored):
    """A dump has `bytea` in hexadecimal."""
    return {
        place
        for place, data in stored.items()
        if text.encode() in data or text.encode().hex().encode() in data
    }
