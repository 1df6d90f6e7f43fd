"""Tells the addresses that the operator has configured what happens to bookings, devices and balances.

Notices are derived from the ledger's state and not from its log, so they are no part of any change. Start with
`notifier`, which the ledger calls about once a second. It takes a `snapshot` of what is true now, from which `notices`
works out what each webhook has not yet been told. Those notices wait in the webhook's `outbox` until its `sender` has
signed and delivered them.
"""
