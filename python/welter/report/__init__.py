"""`welter report`: one self-contained HTML page from the JSON of Welter's benchmarks and of `welter inspect`."""
