FROM debian AS text
ARG WORDS=1000
RUN seq "$WORDS" >/text

FROM debian
RUN useradd --create-home writer
COPY --from=text /text /srv/text
ENV TEXT=/srv/text
USER writer
