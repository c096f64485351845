"""Asks a trained model about photos. Usage: python predict.py RUN|CHECKPOINT|EXPORT "A question?" PHOTO..."""

import sys

import compvqa

source, question, *photos = sys.argv[1:]
for photo, best in zip(photos, compvqa.load(source).predict(photos, question, top=3), strict=True):
    print(photo, best)
