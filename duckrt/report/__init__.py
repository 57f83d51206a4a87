"""`duckrt report`: one HTML page on a prediction query, built from the public SQL functions."""
