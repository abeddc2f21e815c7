"""Searching all that a deployment has stored."""

import asyncio
import subprocess

from turngate.isolation.programs import programs


async def everything_stored(app, workflow_ids):
    """A dump of Postgres, the account's objects with their headers, and the workflows' histories."""
    command = [programs() / "pg_dump", app.env["TURNGATE_DATABASE_URL"]]
    dump = (
        await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    ).stdout
    s3, bucket = app.node.bucket._client, app.node.bucket.name
    listed = s3.list_objects_v2(Bucket=bucket, Prefix=f"artifacts/{app.account_id}/").get(
        "Contents", ()
    )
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
