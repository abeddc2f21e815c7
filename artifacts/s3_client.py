"""A boto3 client that suits both AWS and the stores that imitate it."""

import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..contracts.proxies import proxy_for
from ..contracts.settings import Settings

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

CONNECTIONS = 16


def make_client(settings: Settings, endpoint: str | None, region: str | None) -> "S3Client":
    # boto3 takes a while to load, and many processes never need it.
    import boto3
    from botocore.config import Config

    secret = settings.s3_secret_key
    session = boto3.Session(
        aws_access_key_id=settings.s3_access_key,
        aws_secret_access_key=secret.get_secret_value() if secret else None,
        # ECS, EKS and Lambda set AWS_REGION, but boto3 reads only AWS_DEFAULT_REGION.
        region_name=region or os.environ.get("AWS_REGION") or None,
    )
    # Without ours, boto3 finds an endpoint: AWS's, or one in AWS_ENDPOINT_URL or a profile.
    address = endpoint or session.client("s3").meta.endpoint_url
    is_aws = endpoint is None and ".amazonaws." in address
    proxy = proxy_for(address)
    # With "auto", presigned URLs name AWS's global host, which does not serve every region.
    style = settings.s3_addressing_style or ("virtual" if is_aws else "path")
    config = Config(
        connect_timeout=3,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=CONNECTIONS,
        signature_version="s3v4",
        s3={"addressing_style": style},
        proxies={urlsplit(address).scheme: proxy} if proxy else {},
        # By default uploads are chunked with a trailing CRC, which many stores refuse or store.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client("s3", endpoint_url=endpoint, config=config)
