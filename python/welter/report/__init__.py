"""`welter report`: one self-contained HTML page from the JSON of `welter bench` and `welter inspect`."""
