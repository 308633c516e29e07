FROM debian
WORKDIR /app
COPY --chmod=755 total.sh .
