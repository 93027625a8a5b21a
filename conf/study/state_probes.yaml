name: state_probes
