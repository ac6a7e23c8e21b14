"""What every method builds on: layers, inputs, the state that compression adds, and the policy protocol."""
