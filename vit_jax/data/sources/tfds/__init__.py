"""TensorFlow Datasets: finding, reading and writing its records."""
