"""What several studies of boxes share: answers and baselines, designed trials, probes, and the nulling of tags."""
