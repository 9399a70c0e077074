"""Ray actors around learners and samplers. Algorithms, rewards and environments stay on the driver."""
