"""Every message, enum and stub of the API under one name."""

from .v1.admin_service_pb2 import *
from .v1.admin_service_pb2_grpc import AdminServiceStub as AdminServiceStub
from .v1.billing_pb2 import *
from .v1.billing_service_pb2 import *
from .v1.billing_service_pb2_grpc import BillingServiceStub as BillingServiceStub
from .v1.content_pb2 import *
from .v1.credential_pb2 import *
from .v1.event_pb2 import *
from .v1.schedule_pb2 import *
from .v1.session_pb2 import *
from .v1.turn_pb2 import *
from .v1.turn_service_pb2 import *
from .v1.turn_service_pb2_grpc import TurnServiceStub as TurnServiceStub
