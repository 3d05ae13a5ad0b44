const axis = {
  gridcolor: "#edf0f5",
  zeroline: false,
  automargin: true,
  exponentformat: "e",
  minexponent: 4,
  title: { standoff: 8, font: { size: 12 } },
};
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4a5568" },
    // Room for the usual labels, since Plotly draws a plot again each time it widens a margin.
    margin: { l: 64, r: 16, t: 8, b: 46 },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { align: "left" },
    xaxis: axis,
    yaxis: axis,
  },
};

function draw(element) {
  const source = element.querySelector("script[type='application/json']");
  if (!source) return;
  source.remove();
  const { data, layout } = JSON.parse(source.textContent);
  for (const name of ["xaxis", "yaxis"]) {
    // A log axis would otherwise label 2 and 5 in each decade with a bare digit.
    if (layout[name]?.type === "log") Object.assign(layout[name], { minorloglabels: "complete", tickangle: 0 });
  }
  if (data.length > 1 && layout.showlegend !== false && data.some((trace) => trace.showlegend !== false)) {
    layout.margin = { t: 32 };
  }
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const config = { responsive: true, displaylogo: false, modeBarButtons };
  Plotly.newPlot(element, data, { ...layout, template }, config);
}

// A plot is drawn when it comes near the window, in a task of its own, so that the page stays responsive.
const plots = document.querySelectorAll(".plot");
const observer = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && setTimeout(draw, 0, entry.target)),
  { rootMargin: "400px" },
);
plots.forEach((plot) => observer.observe(plot));
addEventListener("beforeprint", () => plots.forEach(draw));
