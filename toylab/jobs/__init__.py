"""What the commands do, as a library: from settings to a trained run, or to a report."""
