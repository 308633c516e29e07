FROM debian
COPY --chmod=755 test.sh /tests/
