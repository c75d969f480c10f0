"""Put a question to the tuned model: python ask.py QUESTION"""

import sys

from transformers import pipeline

chat = pipeline("text-generation", "models/final")
[answer] = chat([{"role": "user", "content": sys.argv[1]}], max_new_tokens=20, do_sample=False)
print(answer["generated_text"][-1]["content"])
