"""What a Python object is: where its memory lies, and in what shape."""
