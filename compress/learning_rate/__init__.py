"""The learning rate as a policy, for schedules that carry their own."""
