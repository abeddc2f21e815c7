"""Connections and secrets, from `TURNGATE_*` variables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, FilePath, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from .errors import SetupError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TURNGATE_", env_ignore_empty=True, use_attribute_docstrings=True
    )

    config: Path | None = None
    """The TOML file, where `--config` is not given."""
    listen: str = "127.0.0.1:7470"
    """Where the API serves gRPC."""
    http_listen: str | None = None
    """Where the API serves [HTTP](../http.md), such as `127.0.0.1:7480`. Without it, it serves none."""
    ops_listen: str | None = None
    """Where a process serves `/metrics`, `/readyz` and `/healthz` over HTTP."""
    admin_key: SecretStr | None = None
    """The admin key, of 16 characters or more. The API does not start without it."""
    previous_admin_key: SecretStr | None = None
    """A second admin key that the API accepts, while clients change over to the first."""
    secret_keys: SecretStr | None = None
    """The [keys that encrypt credentials](../operations.md#secret-keys), newest first."""
    tls_cert_file: FilePath | None = None
    """The API's certificate chain. With its key, it turns TLS on."""
    tls_key_file: FilePath | None = None
    """The API's private key."""
    tls_client_ca_file: FilePath | None = None
    """Require client certificates signed by this CA."""
    database_url: SecretStr | None = None
    """Postgres, directly or through a transaction pooler, as a libpq connection string."""
    database_direct_url: SecretStr | None = None
    """Postgres without the pooler, for notifications and migrations."""
    database_pool_size: PositiveInt = 20
    """Connections for each process."""
    database_statement_cache: int = Field(default=256, ge=0)
    """Prepared statements for each connection. Use 0 if the pooler cannot track them."""
    busy_streams: int = Field(default=16, ge=0)
    """With more streams than this in a commit, a worker saves CPU by merging deltas for 100 ms, not 50."""
    temporal_address: str | None = None
    """Temporal's frontend, as `host:port`."""
    temporal_namespace: str = "default"
    """The namespace of the workflows."""
    temporal_task_queue: str = "turngate"
    """Deployments that share a namespace need a queue each."""
    temporal_api_key: SecretStr | None = None
    """For Temporal Cloud. It turns TLS on."""
    temporal_tls: bool = False
    """Use TLS to Temporal. Any of the next three files turns it on too."""
    temporal_ca_file: FilePath | None = None
    """The CA of Temporal's certificate."""
    temporal_cert_file: FilePath | None = None
    """Our certificate, for mTLS to Temporal."""
    temporal_key_file: FilePath | None = None
    """Its private key."""
    s3_bucket: str = "turngate"
    """Holds the artifacts."""
    s3_endpoint: str | None = None
    """For S3-compatible stores. The default is AWS."""
    s3_public_endpoint: str | None = None
    """The address in presigned URLs, if callers reach the store by another."""
    s3_region: str | None = None
    """The default is `AWS_REGION`, then `AWS_DEFAULT_REGION`, then the AWS profile's."""
    s3_addressing_style: Literal["path", "virtual"] | None = None
    """Whether the bucket is named in the path or the host. The default is `virtual` only for AWS."""
    s3_access_key: str | None = None
    """Without it, AWS's usual credential chain is used."""
    s3_secret_key: SecretStr | None = None
    """Goes with the access key."""
    bwrap: Path | None = None
    """The bubblewrap program, for [sandboxes](../sandbox.md). The default is `bwrap` on the `PATH`."""
    otlp_endpoint: str | None = None
    """A collector's OTLP/HTTP address, such as `http://localhost:4318`, for traces and metrics."""
    trace_content: bool = False
    """Put prompts, answers and tool arguments on spans."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least level that is logged."""

    @classmethod
    def from_env(cls, variables: Mapping[str, str], **more: Any) -> "Settings":
        """These variables over the process's own."""
        given = {name.removeprefix("TURNGATE_").lower(): value for name, value in variables.items()}
        known: dict[str, Any] = {name: v for name, v in given.items() if name in cls.model_fields}
        return cls(**(known | more))

    def require(self, name: str) -> str:
        value = getattr(self, name)
        if value is None:
            raise SetupError(f"TURNGATE_{name.upper()} is not set")
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    @property
    def direct_database(self) -> str:
        return self.require("database_direct_url" if self.database_direct_url else "database_url")


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"TURNGATE_{str(problem['loc'][0]).upper()}: {problem['msg']}") from None


def secret_from(variable: str, used_by: str) -> str:
    """The value of a variable that the configuration names."""
    if value := os.environ.get(variable, "").strip():
        return value
    raise SetupError(f"{used_by}: the variable {variable} is not set")
