FROM debian
COPY --chmod=755 shop.py /usr/local/bin/shop
