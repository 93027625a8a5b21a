"""The studies that run on every task that has the spans they need."""
