"""The API and its events, from the `.proto` files and their comments."""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from .markdown import table

ROOT = Path(__file__).parents[2]
EVENT_FILES = ["event", "billing"]


def descriptors():
    protos = sorted((ROOT / "contracts" / "proto").rglob("*.proto"))
    with tempfile.NamedTemporaryFile() as out:
        flags = [f"-I{ROOT}/contracts/proto", "--include_source_info", f"-o{out.name}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *protos], check=True)
        return {
            Path(file.name).stem: file for file in FileDescriptorSet.FromString(out.read()).file
        }


def type_of(field, message):
    name = field.type_name.rpartition(".")[2]
    if entry := next((nested for nested in message.nested_type if nested.name == name), None):
        return f"map of {type_of(entry.field[1], entry)}"
    name = name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.HasField("oneof_index") and not field.proto3_optional:
        return f"{name}, one `{message.oneof_decl[field.oneof_index].name}`"
    return f"{'repeated ' * (field.label == field.LABEL_REPEATED)}{'optional ' * field.proto3_optional}{name}"


def proto_sections(file):
    comments = {
        tuple(at.path): " ".join(at.leading_comments.split())
        for at in file.source_code_info.location
    }

    def section(path, heading, header, rows):
        rows = [(*row, comments.get((*path, 2, index), "")) for index, row in enumerate(rows)]
        about = f"{comments[path]}\n\n" if comments.get(path) else ""
        body = table([*header, "Meaning"], rows) if rows else "No fields.\n"
        return f"{heading}\n\n{about}{body}"

    for index, service in enumerate(file.service):
        methods = [(f"`{m.name}`" + " (stream)" * m.server_streaming,) for m in service.method]
        yield section((6, index), f"## {service.name}", ["Method"], methods)
    if not file.service:
        yield f"## {Path(file.name).stem.capitalize()} types\n"
    for index, message in enumerate(file.message_type):
        fields = [(f"`{field.name}`", type_of(field, message)) for field in message.field]
        yield section((4, index), f"### {message.name}", ["Field", "Type"], fields)
    for index, enum in enumerate(file.enum_type):
        yield section(
            (5, index), f"### {enum.name}", ["Value"], [(f"`{v.name}`",) for v in enum.value]
        )


def pages():
    files = descriptors()
    first = ["turn_service", "session", "turn", "content"]
    others = [name for name in files if name not in first + EVENT_FILES]

    def page(title, names):
        intro = "Package `turngate.v1`. The `.proto` files are in `contracts/proto`.\n"
        sections = (section for name in names for section in proto_sections(files[name]))
        return "\n".join([f"# {title}\n\n{intro}", *sections])

    return {
        "api.md": page("API", first + others),
        "events.md": page("Session events and billing events", EVENT_FILES),
    }
