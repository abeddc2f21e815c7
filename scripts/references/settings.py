"""The variables and the configuration file, from their pydantic models."""

import json

from turngate.contracts import config
from turngate.contracts.settings import Settings

from .markdown import table

SECTIONS = {
    "Top level": config.Config,
    "`[providers.NAME]`": config.ProviderConfig,
    "`[models.NAME]`": config.ModelConfig,
    "`[models.NAME.price]`": config.PriceConfig,
    "`[models.NAME.profile]`": config.OpenModelProfile,
    "`[tools.NAME]`": config.PythonToolConfig,
    "`[mcp.NAME]`": config.McpConfig,
    "`[sandboxes.NAME]`": config.SandboxConfig,
    "`[hooks.NAME]`": config.HookConfig,
    "`[sinks.NAME]`": config.SinkConfig,
    "`[turns]`": config.TurnsConfig,
    "`[context]`": config.ContextConfig,
    "`[retention]`": config.RetentionConfig,
    "`[limits]`": config.LimitsConfig,
    "`[http]`": config.HttpConfig,
}
CLIENT_VARIABLES = [
    ("`TURNGATE_ADDRESS`", "The API. The default is `127.0.0.1:7470`."),
    ("`TURNGATE_API_KEY`", "An account's key."),
    ("`TURNGATE_CLIENT_TLS`", "`true` for TLS with the system's CAs."),
    ("`TURNGATE_CLIENT_CA_FILE`", "TLS with this CA."),
    ("`TURNGATE_CLIENT_CERT_FILE`, `TURNGATE_CLIENT_KEY_FILE`", "For mTLS."),
    ("`TURNGATE_TEMPORAL_UI`", "The Temporal UI's address, for the links that commands print."),
    (
        "`TURNGATE_CACHE_DIR`",
        "Where the embedded stack and sandboxes' packages are installed.",
    ),
]


def settings_table(model, name=str):
    schema, rows = model.model_json_schema()["properties"], []
    for key, field in model.model_fields.items():
        if not field.description:
            continue
        is_empty = field.default in (None, [], {})
        default = (
            "required"
            if field.is_required()
            else ""
            if is_empty
            else f"`{json.dumps(field.default, default=int)}`"
        )
        options = [
            v for form in schema[key].get("anyOf", [schema[key]]) for v in form.get("enum", ())
        ]
        choices = f" One of {', '.join(f'`{option}`' for option in options)}." if options else ""
        rows.append((f"`{name(key)}`", default, field.description + choices))
    return table(["Name", "Default", "Meaning"], rows)


def pages():
    parts = [
        "# Settings\n\n## Variables of the servers\n",
        settings_table(Settings, lambda key: f"TURNGATE_{key.upper()}"),
        "## Variables of clients and commands\n",
        table(["Name", "Meaning"], CLIENT_VARIABLES),
        "## The configuration file\n\nTOML, in UTF-8. An unknown key is an error.\n",
    ]
    parts += [f"### {title}\n\n{settings_table(model)}" for title, model in SECTIONS.items()]
    return {"settings.md": "\n".join(parts)}
