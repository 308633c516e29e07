// The bundler takes these.
declare module "*.css";
