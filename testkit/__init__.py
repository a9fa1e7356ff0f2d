"""What tests, benchmarks and tools share: the oracle, a rig for each device, the simulated GPU."""
