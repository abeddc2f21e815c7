"""S3, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from ..contracts.settings import Settings

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

T = TypeVar("T")
URL_SECONDS = 300
_THREADS = 16
_ABSENT = ("NoSuchKey", "404")


class StorageUnavailable(Exception):
    pass


def key_of(account_id: str, artifact_id: str) -> str:
    return f"artifacts/{account_id}/{artifact_id}"


class Bucket:
    def __init__(self, settings: Settings) -> None:
        self.name = settings.s3_bucket
        self._settings = settings
        self._threads = ThreadPoolExecutor(_THREADS, "s3")
        self._making_client = Lock()

    def _make_client(self, endpoint: str | None) -> "S3Client":
        # boto3 takes a while to load, and many processes never need it.
        import boto3
        from botocore.config import Config

        settings, secret = self._settings, self._settings.s3_secret_key
        config = Config(
            connect_timeout=3,
            read_timeout=20,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=_THREADS,
            signature_version="s3v4",
            s3={"addressing_style": "path" if endpoint else "auto"},
        )
        with self._making_client:
            return boto3.Session().client(
                "s3",
                endpoint_url=endpoint,
                region_name=settings.s3_region,
                aws_access_key_id=settings.s3_access_key,
                aws_secret_access_key=secret.get_secret_value() if secret else None,
                config=config,
            )

    @cached_property
    def _client(self) -> "S3Client":
        return self._make_client(self._settings.s3_endpoint)

    @cached_property
    def _signer(self) -> "S3Client":
        public = self._settings.s3_public_endpoint
        return self._make_client(public) if public else self._client

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except (BotoCoreError, ClientError, ValueError) as error:
            raise StorageUnavailable(str(error)) from error

    async def _if_present(self, call: Callable[[], T]) -> T | None:
        try:
            return await self._run(call)
        except StorageUnavailable as error:
            cause = error.__cause__
            if isinstance(cause, ClientError) and cause.response["Error"]["Code"] in _ABSENT:
                return None
            raise

    async def put(self, key: str, data: bytes, media_type: str) -> None:
        await self._run(
            lambda: self._client.put_object(
                Bucket=self.name, Key=key, Body=data, ContentType=media_type
            )
        )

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
        where = {"Bucket": self.name, "Key": key}
        return await self._run(
            lambda: self._signer.generate_presigned_url("get_object", where, URL_SECONDS)
        )

    async def check(self) -> None:
        await self._run(lambda: self._client.head_bucket(Bucket=self.name))

    async def create_if_missing(self) -> None:
        if await self._is_there():
            return
        try:
            await self._run(lambda: self._client.create_bucket(Bucket=self.name))
        except StorageUnavailable:
            # Another migration may have come first. Stores differ in how they say so.
            if not await self._is_there():
                raise

    async def _is_there(self) -> bool:
        return bool(await self._if_present(lambda: self._client.head_bucket(Bucket=self.name)))
