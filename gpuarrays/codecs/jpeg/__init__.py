"""JPEG tiles, decoded to the same bits as libjpeg-turbo's defaults on either device."""
