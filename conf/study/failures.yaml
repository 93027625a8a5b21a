name: failures
