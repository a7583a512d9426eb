"""JPEG tiles, decoded and encoded to the same bits as libjpeg-turbo's on either device."""
