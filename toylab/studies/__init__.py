"""The studies that run on every task that has the spans they need. Each file is one study, and has its name."""
