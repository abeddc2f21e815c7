"""Fixed limits. Those that an operator can change are in `config`."""

KIB = 1024
MIB = 1024 * KIB

REQUEST_BYTES = 40 * MIB
EVENT_BYTES = MIB
PAGE_BYTES = 3 * MIB
# The text of one input or one model response, which must fit in an event.
TEXT_BYTES = 900 * KIB
# A provider's response on the wire, with framing and generated images.
RESPONSE_BYTES = 128 * MIB
TOOL_RESULT_BYTES = 64 * MIB
IMAGE_BYTES = 32 * MIB
IMAGE_PIXELS = 64_000_000
AGENT_BYTES = MIB

PARTS = 100
TOOLS = 128
CALLS_PER_STEP = 128
SCHEMA_DEPTH = 32
LABELS = 64
NAME_BYTES = 256
REASON_BYTES = KIB
STEPS = 10_000
FALLBACK_MODELS = 4
DELEGATION_DEPTH = 4
OPEN_DELEGATES = 16
NOTES = 200
NOTE_BYTES = 16 * KIB
MICROS = 10**17
