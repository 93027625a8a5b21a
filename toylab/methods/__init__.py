"""Measurements that know no particular task and no particular model."""
