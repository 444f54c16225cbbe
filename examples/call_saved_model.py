"""Classifies image files with an exported SavedModel. It needs only TensorFlow.

ls photos/*.jpg | python examples/call_saved_model.py runs/own_model/saved_model
"""

import json
import sys
from pathlib import Path

import tensorflow as tf

saved_model = tf.saved_model.load(sys.argv[1])
for path in sys.stdin.buffer.read().decode().splitlines():
    image_bytes = tf.constant([Path(path).read_bytes()])
    outputs = saved_model.signatures["serving_bytes"](image_bytes=image_bytes)
    class_name, scores = outputs["class_name"].numpy()[0], outputs["scores"].numpy()[0]
    print(json.dumps({"file": path, "class_name": class_name.decode(), "scores": scores.tolist()}))
