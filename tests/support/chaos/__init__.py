"""What the chaos run is made of: a load, a scenario for each feature, and the faults."""
