name: tag_probes
