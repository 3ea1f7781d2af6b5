"""Builds a user's TF1 graph, and writes the MetaGraphDef that lists its variables.

The request has `output` and `options`.
"""

import os

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import protocol, user_code
from .protocol import Failure, Fields


def export(request: Fields) -> Fields:
    tf, options = user_code.tensorflow(), request["options"]
    name, which = options["graph"], options.get("variables", "model")
    with tf.Graph().as_default() as default:
        built = user_code.function("graph", name)()
    graph = built if isinstance(built, tf.Graph) else default
    collections = ["trainable_variables", f"{which}_variables"]
    if not any(map(graph.get_collection, collections)):
        raise Failure(f"{name}: it makes no {which} variables; build in the default graph, or return your own")
    with graph.as_default():
        tf.compat.v1.train.export_meta_graph(request["output"], collection_list=sorted(set(collections)))
    return {"inputs": user_code.inputs()}


if __name__ == "__main__":
    protocol.answer(export, user_code.explain)
