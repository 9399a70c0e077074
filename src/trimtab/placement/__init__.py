"""Where learners and samplers live, and when each sleeps."""
