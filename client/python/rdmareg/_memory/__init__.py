"""Registration, and the leases that it gives."""
