import "@xterm/xterm/css/xterm.css";
import "uplot/dist/uPlot.min.css";
import "./styles/base.css";
import "./styles/lists.css";
import "./styles/rollout.css";
import { render } from "preact";
import { App } from "./App";
import { listenToKeys } from "./lib/keys";
import { followLinks } from "./lib/router";
import { followTheme } from "./lib/theme";

followTheme();
followLinks();
listenToKeys();
render(<App />, document.body.appendChild(document.createElement("div")));
