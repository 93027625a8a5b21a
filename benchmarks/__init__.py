"""Speed goals, each measured beside a peer in the same run. Use an otherwise idle machine."""
