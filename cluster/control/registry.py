"""Every control feature is registered here: its records in `SCHEMA`, and its service in `Services`."""

from cluster.control import (
    archive,
    audit,
    calendar,
    capacity,
    devices,
    feeds,
    imports,
    maintenance,
    metrics,
    nodes,
    provider_keys,
    reloads,
    sign_ins,
    tenants,
    usage,
    workspaces,
)
from cluster.control.batches import records as batches
from cluster.control.batches.service import BatchService, FileService
from cluster.control.bookings import feature as bookings
from cluster.control.bookings import gpu_use
from cluster.control.bookings import workspaces as workspace_choices
from cluster.control.bookings.service import BookingService
from cluster.control.common import idempotency
from cluster.control.common.service import ServiceContext
from cluster.control.hosts import records as hosts
from cluster.control.hosts.earnings import records as earnings
from cluster.control.hosts.earnings.service import EarningsService
from cluster.control.hosts.service import HostService
from cluster.control.invoices import records as invoices
from cluster.control.invoices.service import InvoiceService
from cluster.control.keys import records as keys
from cluster.control.keys.service import KeyService
from cluster.control.members.service import MemberService
from cluster.control.models import records as models
from cluster.control.models.service import ModelService
from cluster.control.rentals import records as rentals
from cluster.control.rentals.service import RentalService
from cluster.control.reports.service import ReportService
from cluster.control.waitlist import records as waitlist
from cluster.control.waitlist.service import WaitlistService
from cluster.ledger.schema import Schema

SCHEMA = Schema(
    tenants.FEATURE,
    keys.FEATURE,
    sign_ins.FEATURE,
    feeds.FEATURE,
    capacity.FEATURE,
    devices.FEATURE,
    models.FEATURE,
    usage.FEATURE,
    bookings.FEATURE,
    workspace_choices.FEATURE,
    gpu_use.FEATURE,
    waitlist.FEATURE,
    batches.FEATURE,
    invoices.FEATURE,
    maintenance.FEATURE,
    nodes.FEATURE,
    hosts.FEATURE,
    rentals.FEATURE,
    earnings.FEATURE,
    provider_keys.FEATURE,
    reloads.FEATURE,
    idempotency.FEATURE,
)
"""The schema tells the ledger of every event and table. A feature that stores nothing is absent from it."""


class Services:
    """The services offer the API's operations. A route calls them as `services.tenants.create(...)`."""

    def __init__(self, context: ServiceContext) -> None:
        self.tenants = tenants.TenantService(context)
        self.keys = KeyService(context)
        self.imports = imports.ImportService(context)
        self.sign_ins = sign_ins.SignInService(context)
        self.feeds = feeds.FeedService(context)
        self.capacity = capacity.CapacityService(context)
        self.devices = devices.DeviceService(context)
        self.models = ModelService(context)
        self.provider_keys = provider_keys.ProviderKeyService(context)
        self.bookings = BookingService(context)
        self.workspaces = workspaces.WorkspaceService(context, self.bookings)
        self.waitlist = WaitlistService(context, self.bookings)
        self.members = MemberService(context, self.bookings)
        self.archive = archive.ArchiveService(context, self.bookings)
        self.files = FileService(context)
        self.batches = BatchService(context)
        self.maintenance = maintenance.MaintenanceService(context)
        self.nodes = nodes.NodeService(context)
        self.hosts = HostService(context)
        self.rentals = RentalService(context)
        self.calendar = calendar.CalendarService(context)
        self.reports = ReportService(context, self.bookings)
        self.earnings = EarningsService(context)
        self.invoices = InvoiceService(context)
        self.audit = audit.AuditService(context, SCHEMA)
        self.metrics = metrics.MetricsService(context)
