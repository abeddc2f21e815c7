"""Fixed limits. Those that an operator can change are in `config`."""

KIB = 1024
MIB = 1024 * KIB

REQUEST_BYTES = 40 * MIB
# Set fields and list entries at any depth. Each takes far more memory than its bytes on the wire.
REQUEST_FIELDS = 50_000
# The same of a request in JSON, where schemas count too, and the items of its `input`.
REQUEST_VALUES = 200_000
INPUT_ITEMS = 5_000
# The text of the stored items to which one such input refers.
REFERRED_BYTES = 8 * MIB
EVENT_BYTES = MIB
PAGE_BYTES = 3 * MIB
# The text of one input or one model response, which must fit in an event.
TEXT_BYTES = 900 * KIB
# A provider's response on the wire, with framing and generated images.
RESPONSE_BYTES = 128 * MIB
TOOL_RESULT_BYTES = 64 * MIB
IMAGE_BYTES = 32 * MIB
FILE_BYTES = 32 * MIB
# The text that is taken from one PDF, and from all the files of one request.
PDF_TEXT_BYTES = 4 * MIB
FILES_TEXT_BYTES = 64 * MIB
# One imported item, without its blobs.
ITEM_BYTES = 2 * MIB
# The history that a fork copies.
FORK_ITEMS = 100_000
FORK_BYTES = 128 * MIB
FORK_FILE_VERSIONS = 200_000
# Its decoder keeps four copies.
WEBP_PIXELS = 20_000_000
IMAGE_PIXELS = 64_000_000
AGENT_BYTES = MIB

PARTS = 100
TOOLS = 128
CALLS_PER_STEP = 128
SCHEMA_DEPTH = 32
# JSON objects in all the schemas of one request, and values of any kind.
SCHEMA_OBJECTS = 10_000
SCHEMA_VALUES = 100_000
# CPU time for checking those schemas, for one value against a schema, and for one image or file.
SCHEMA_CHECK_SECONDS = 20
VALIDATION_SECONDS = 5
IMAGE_SECONDS = 30
FILE_SECONDS = 20
# The text of all the steering that waits for one turn, and of all input since the last answer.
STEERING_BYTES = 4 * MIB
UNANSWERED_BYTES = 16 * MIB
LABELS = 64
NAME_BYTES = 256
REASON_BYTES = KIB
STEPS = 10_000
FALLBACK_MODELS = 4
SUB_AGENTS = 1_000
DELEGATION_DEPTH = 4
OPEN_DELEGATES = 16
# Under one root turn, at all levels: those that have not ended, and all that there have been.
OPEN_DELEGATES_IN_TREE = 64
DELEGATES_IN_TREE = 1_000
JOB_HANDLE_BYTES = 16 * KIB
SCHEDULED_TEXT_BYTES = 64 * KIB
LEASE_SECONDS = 3_600
POLLED_ACTIONS = 100
# Of one account, on one API process.
OPEN_POLLS = 1_000
SECRET_BYTES = 16 * KIB
NOTES = 200
NOTE_BYTES = 16 * KIB
MICROS = 10**17
PLAN_BYTES = 64 * KIB
PLAN_LIMITS = 100
# How long a session token can last, and what one user's tokens may ask of one API process.
TOKEN_SECONDS = 86_400
TOKEN_REQUESTS_PER_SECOND = 50
TOKEN_STREAMS = 20
