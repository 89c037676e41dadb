"""Where a request's pictures may come from. vLLM alone would fetch any URL, and decode them all at once."""

import os
from typing import Any

from urllib3.util import Url
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, ImageMediaIO, MediaConnector

from strata_placement.sizes import MIB, format_size
from strata_vllm.pictures.decoding import MOST_FILE_BYTES, refusal

CONNECTOR = "strata"


def restrict() -> None:
    MEDIA_CONNECTOR_REGISTRY.register(CONNECTOR)(PictureConnector)
    os.environ.setdefault("VLLM_MEDIA_CONNECTOR", CONNECTOR)
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")  # one could lead away from the allowed domains


class PictureConnector(MediaConnector):
    def _assert_url_in_allowed_media_domains(self, url_spec: Url) -> None:
        if not self.allowed_media_domains:
            raise refusal(
                "This server fetches no URL. Send the picture itself, in base64, or start the server with "
                "--allowed-media-domains."
            )
        super()._assert_url_in_allowed_media_domains(url_spec)

    def _load_data_url(self, url: str, media_io: Any) -> Any:
        try:
            return super()._load_data_url(url, media_io)
        except (NotImplementedError, ValueError) as error:
            if getattr(error, "parameter", None):
                raise
            raise refusal("A picture's data is not valid base64. Send it as data:image/png;base64,DATA.") from error

    def _load_file_url(self, url_spec: Url, media_io: Any) -> Any:
        try:
            return super()._load_file_url(url_spec, media_io)
        except OSError as error:
            raise refusal(f"A picture's file cannot be read: {error.strerror}. Check its path.") from error

    def _image_io(self, image_mode: str | None = "RGB") -> ImageMediaIO:
        return _Undecoded(max_filesize_mb=MOST_FILE_BYTES // MIB)


class _Undecoded(ImageMediaIO):
    def load_bytes(self, data: bytes) -> Any:
        self._validate_encoded_size(len(data))
        return bytes(data)

    def _validate_encoded_size(self, size: int) -> None:
        if size > MOST_FILE_BYTES:
            raise refusal(f"A picture's file is over the limit of {format_size(MOST_FILE_BYTES)}. Scale it down.")
