"""What is sent to AWS and to other stores. A stand-in answers, so no request leaves the process."""

import base64
import hashlib
import io
import os
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.awsrequest import AWSResponse
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPResponse

from turngate.artifacts.bucket import Bucket
from turngate.contracts.errors import StorageUnavailable
from turngate.contracts.settings import Settings

OTHER_STORE = "https://store.invalid"


class Store:
    """Takes the place of botocore's HTTP client."""

    def __init__(self):
        self.requests = []
        self.respond = lambda request: (200, {}, "")

    def send(self, request):
        self.requests.append(request)
        status, headers, code = self.respond(request)
        body = f"<Error><Code>{code}</Code></Error>".encode() if code else b""
        raw = HTTPResponse(io.BytesIO(body), preload_content=False)
        return AWSResponse(request.url, status, headers, raw)


@pytest.fixture(autouse=True)
def store(monkeypatch, without_proxies):
    for name in list(os.environ):
        if name.startswith(("AWS_", "TURNGATE_S3_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    store = Store()
    monkeypatch.setattr(URLLib3Session, "send", store.send)
    return store


def bucket(name="files", **settings):
    settings = {f"s3_{setting}": value for setting, value in settings.items()}
    return Bucket(Settings(s3_bucket=name, s3_access_key="id", s3_secret_key="key", **settings))


async def presigned(bucket):
    """The URL without its query, and the region of its signature."""
    assert await bucket.exists("key")
    url = await bucket.url("key")
    [credential] = parse_qs(urlsplit(url).query)["X-Amz-Credential"]
    return url.partition("?")[0], credential.split("/")[2]


def signed_for(request):
    return request.headers["Authorization"].decode().split("/")[2]


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"region": "ap-east-1"}, "https://files.s3.ap-east-1.amazonaws.com/key"),
        ({"region": "eu-west-1", "name": "a.b"}, "https://s3.eu-west-1.amazonaws.com/a.b/key"),
        ({"region": "cn-north-1"}, "https://files.s3.cn-north-1.amazonaws.com.cn/key"),
        ({"region": "auto", "endpoint": OTHER_STORE}, f"{OTHER_STORE}/files/key"),
        (
            {"region": "auto", "endpoint": OTHER_STORE, "addressing_style": "virtual"},
            "https://files.store.invalid/key",
        ),
        (
            {"region": "west", "endpoint": OTHER_STORE, "public_endpoint": "https://cdn.invalid"},
            "https://cdn.invalid/files/key",
        ),
    ],
)
async def test_a_presigned_url_names_the_regions_own_host(settings, url):
    assert await presigned(bucket(**settings)) == (url, settings["region"])


@pytest.mark.parametrize("region", [None, "us-west-2"])
async def test_a_presigned_url_is_for_the_region_that_the_bucket_is_really_in(store, region):
    headers = {"x-amz-bucket-region": "eu-north-1"}
    store.respond = lambda request: (
        200 if signed_for(request) == "eu-north-1" else 301,
        headers,
        "",
    )
    files = bucket(region=region)
    for _ in range(2):
        url = "https://files.s3.eu-north-1.amazonaws.com/key"
        assert await presigned(files) == (url, "eu-north-1")
    assert len(store.requests) == 3


async def test_the_region_is_ours_then_aws_region_then_aws_default_region(monkeypatch):
    assert (await presigned(bucket()))[1] == "us-east-1"
    for variable, region in (
        ("AWS_DEFAULT_REGION", "us-west-1"),
        ("AWS_REGION", "eu-west-3"),
        ("TURNGATE_S3_REGION", "sa-east-1"),
    ):
        monkeypatch.setenv(variable, region)
        assert (await presigned(bucket()))[1] == region


@pytest.mark.parametrize(
    ("settings", "refusal", "locations"),
    [
        ({}, "", [None]),
        ({"region": "us-east-1"}, "", [None]),
        ({"region": "eu-west-1"}, "", ["eu-west-1"]),
        ({"region": "auto", "endpoint": OTHER_STORE}, "", [None]),
        ({"region": "west", "endpoint": OTHER_STORE}, "InvalidLocationConstraint", ["west", None]),
    ],
)
async def test_a_bucket_is_created_in_its_region(store, settings, refusal, locations):
    def respond(request):
        if request.method == "HEAD":
            return 404, {}, ""
        return (400, {}, refusal) if refusal and request.body else (200, {}, "")

    store.respond = respond
    await bucket(**settings).create_if_missing()
    bodies = [(r.body or b"").decode() for r in store.requests if r.method == "PUT"]
    assert [
        (body and re.search("Constraint>(.*?)<", body)[1]) or None for body in bodies
    ] == locations


async def test_a_bucket_that_may_not_be_made_in_its_region_is_not_made_elsewhere(store):
    store.respond = lambda r: (404, {}, "") if r.method == "HEAD" else (403, {}, "AccessDenied")
    with pytest.raises(StorageUnavailable, match="AccessDenied"):
        await bucket(region="eu-west-1").create_if_missing()
    assert [request.method for request in store.requests].count("PUT") == 1


async def test_the_only_checksum_is_the_one_that_every_store_takes(store):
    files = bucket(endpoint=OTHER_STORE)
    await files.put("key", b"data", "text/plain")
    await files.get("key")
    put, _ = store.requests
    names = [name.lower() for request in store.requests for name in request.headers]
    assert [
        name for name in names if re.search("checksum|trailer|(content|transfer)-encoding", name)
    ] == []
    assert put.headers["Content-MD5"] == base64.b64encode(hashlib.md5(b"data").digest())
