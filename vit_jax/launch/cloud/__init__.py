"""Google Cloud's side of a launch: gcloud, and the control planes that make slices."""
