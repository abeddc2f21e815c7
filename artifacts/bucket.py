"""S3, off the event loop."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cached_property, partial
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from ..contracts.errors import SetupError, StorageUnavailable
from ..contracts.settings import Settings
from ..isolation.shares import Shares
from ..isolation.threads import SharedThreads
from .s3_client import CONNECTIONS, make_client

if TYPE_CHECKING:
    from botocore.awsrequest import AWSResponse
    from types_boto3_s3 import S3Client

T = TypeVar("T")
URL_SECONDS = 300
PART_BYTES = 8 * 2**20
_ABSENT = ("NoSuchKey", "404")
# AWS refuses its first region as a bucket's location. Stores such as R2 sign with "auto".
_NOT_LOCATIONS = ("us-east-1", "aws-global", "auto")
_UNKNOWN_LOCATION = ("InvalidLocationConstraint", "InvalidRegion")


def key_of(account_id: str, artifact_id: str) -> str:
    return f"artifacts/{account_id}/{artifact_id}"


def _code(error: StorageUnavailable) -> str | None:
    cause = error.__cause__
    return cause.response["Error"].get("Code") if isinstance(cause, ClientError) else None


def _md5(data: bytes) -> str:
    """Every store takes this checksum, and a bucket with Object Lock demands one."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


class Bucket:
    def __init__(self, settings: Settings) -> None:
        self.name = settings.s3_bucket
        self._settings = settings
        self._threads = SharedThreads("s3", Shares(CONNECTIONS, greed=3))
        self._making_client = Lock()
        self._clients: dict[tuple[str | None, str | None], S3Client] = {}
        # The region that the store last accepted in a signature.
        self._accepted_region: str | None = None
        self._has_answered = False

    def _client_for(self, endpoint: str | None, region: str | None) -> "S3Client":
        with self._making_client:
            if (endpoint, region) not in self._clients:
                self._clients[endpoint, region] = make_client(self._settings, endpoint, region)
            return self._clients[endpoint, region]

    @cached_property
    def _client(self) -> "S3Client":
        client = self._client_for(self._settings.s3_endpoint, self._settings.s3_region)
        client.meta.events.register("after-call.s3", self._note_region)
        return client

    def _note_region(
        self, http_response: "AWSResponse", context: dict[str, Any], **_: object
    ) -> None:
        """boto3 follows a bucket to its real region in requests, but not in presigned URLs."""
        if http_response.status_code < 300:
            self._accepted_region = context.get("signing", {}).get("region")
            self._has_answered = True

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except (BotoCoreError, ClientError, SetupError, ValueError) as error:
            raise StorageUnavailable(str(error)) from error

    async def _if_present(self, call: Callable[[], T]) -> T | None:
        try:
            return await self._run(call)
        except StorageUnavailable as error:
            if _code(error) in _ABSENT:
                return None
            raise

    async def put(self, key: str, data: bytes, media_type: str, disposition: str = "") -> None:
        """A download gets the `disposition` as its Content-Disposition header."""
        headers: Any = {"ContentDisposition": disposition} if disposition else {}

        def write() -> None:
            self._client.put_object(
                Bucket=self.name,
                Key=key,
                Body=data,
                ContentType=media_type,
                ContentMD5=_md5(data),
                **headers,
            )

        await self._run(write)

    async def put_parts(
        self, key: str, parts: AsyncIterator[bytes], media_type: str, disposition: str = ""
    ) -> None:
        """If this does not finish, the store keeps the parts until `abort_uploads`."""
        where: Any = {"Bucket": self.name, "Key": key}
        headers: Any = {"ContentDisposition": disposition} if disposition else {}
        begun = await self._run(
            lambda: self._client.create_multipart_upload(**where, ContentType=media_type, **headers)
        )
        where["UploadId"] = begun["UploadId"]

        def send(number: int, part: bytes) -> Any:
            sent = self._client.upload_part(
                **where, PartNumber=number, Body=part, ContentMD5=_md5(part)
            )
            return {"PartNumber": number, "ETag": sent["ETag"]}

        tags: list[Any] = []
        async for part in parts:
            tags.append(await self._run(partial(send, len(tags) + 1, part)))
        await self._run(
            lambda: self._client.complete_multipart_upload(**where, MultipartUpload={"Parts": tags})
        )

    async def abort_uploads(self, key: str) -> None:
        def abort() -> None:
            listed = self._client.list_multipart_uploads(Bucket=self.name, Prefix=key)
            for upload in listed.get("Uploads", ()):
                if upload["Key"] == key:
                    self._client.abort_multipart_upload(
                        Bucket=self.name, Key=key, UploadId=upload["UploadId"]
                    )

        await self._run(abort)

    async def get(self, key: str, byte_range: str = "") -> bytes | None:
        span: Any = {"Range": byte_range} if byte_range else {}

        def read() -> bytes:
            return self._client.get_object(Bucket=self.name, Key=key, **span)["Body"].read()

        return await self._if_present(read)

    async def exists(self, key: str) -> bool:
        return bool(
            await self._if_present(lambda: self._client.head_object(Bucket=self.name, Key=key))
        )

    async def delete(self, key: str) -> None:
        await self._run(lambda: self._client.delete_object(Bucket=self.name, Key=key))

    async def url(self, key: str) -> str:
        """A presigned URL. Call `exists` first: any request that succeeds reveals the region."""
        settings, where = self._settings, {"Bucket": self.name, "Key": key}
        endpoint = settings.s3_public_endpoint or settings.s3_endpoint

        def sign() -> str:
            signer = self._client_for(endpoint, self._accepted_region or settings.s3_region)
            return signer.generate_presigned_url("get_object", where, URL_SECONDS)

        return await self._run(sign)

    async def urls(self, keys: Sequence[str]) -> list[str]:
        """Presigned, whether or not the objects exist."""
        if keys and not self._has_answered:
            await self.exists(keys[0])
        return [await self.url(key) for key in keys]

    async def check(self) -> None:
        await self._run(lambda: self._client.head_bucket(Bucket=self.name))

    async def create_if_missing(self) -> None:
        if await self._is_there():
            return
        try:
            await self._create()
        except StorageUnavailable:
            # Another migration may have come first. Stores differ in how they say so.
            if not await self._is_there():
                raise

    async def _create(self) -> None:
        region = await self._run(lambda: self._client.meta.region_name)
        if region not in _NOT_LOCATIONS:
            location: Any = {"LocationConstraint": region}
            try:
                await self._run(
                    lambda: self._client.create_bucket(
                        Bucket=self.name, CreateBucketConfiguration=location
                    )
                )
                return
            except StorageUnavailable as error:
                # Some stores take any region in a signature, and have their own names for places.
                if _code(error) not in _UNKNOWN_LOCATION:
                    raise
        await self._run(lambda: self._client.create_bucket(Bucket=self.name))

    async def _is_there(self) -> bool:
        return bool(await self._if_present(lambda: self._client.head_bucket(Bucket=self.name)))
