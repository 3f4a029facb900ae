"""Feature extraction for the joint network. These modules have no learned parameters."""
