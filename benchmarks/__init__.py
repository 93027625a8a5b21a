"""Speed goals, each beside a floor or a peer of the same run. For a peer, use an otherwise idle machine."""
