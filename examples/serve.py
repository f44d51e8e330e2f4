"""Serves a frozen ImageNet DenseNet-121 over HTTP, to this computer only.

    python examples/serve.py --port 8000
    curl --data-binary @photo.jpg localhost:8000

The answer is JSON, with the five likeliest classes. Each request has a thread of its own, and all
threads share one frozen model. It needs the `weights` extra.
"""

import argparse
import contextlib
import functools
import io
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision.models import DenseNet121_Weights

import dense_kernels as dk

IMAGENET = DenseNet121_Weights.IMAGENET1K_V1  # for its class names and its preprocessing
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def classify(served: nn.Module, picture: Image.Image) -> dict[str, float]:
    x = IMAGENET.transforms()(picture)[None].to(next(served.parameters()).device)
    chances, classes = served(x)[0].float().softmax(0).topk(5)
    names = [IMAGENET.meta["categories"][index] for index in classes.tolist()]
    return dict(zip(names, chances.tolist(), strict=True))


class Handler(BaseHTTPRequestHandler):
    def __init__(self, served: nn.Module, *args: Any) -> None:
        self.served = served
        super().__init__(*args)

    def do_POST(self) -> None:
        try:
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        except (OSError, ValueError, Image.DecompressionBombError):
            self.send_error(HTTPStatus.BAD_REQUEST, "expected a picture as the request's body")
            return
        answer = json.dumps(classify(self.served, picture))
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(f"{answer}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", default="timm/densenet121.tv_in1k")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    model = dk.densenet121(options.weights).to(options.device)
    served = dk.freeze(model, PRECISIONS[options.precision])
    classify(served, Image.new("RGB", (224, 224)))  # the first call packs the weights

    handler = functools.partial(Handler, served)
    with ThreadingHTTPServer(("127.0.0.1", options.port), handler) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
