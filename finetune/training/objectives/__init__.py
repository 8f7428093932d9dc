"""What a run minimizes. `base.Objective` is the interface, and each other module is one loss."""
