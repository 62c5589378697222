// A row for each device, user and stream. Its right edge is the end of the latest job.
const STAGES = ["upload", "kernel", "download"];
const ROW = 20, AXIS = 22, LABELS = 190, LATEST_SPANS = 60;

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

function barsOf([, user, kernel, name, jobs, device, stream, stages]) {
  const title = `${kernel}${name && ` (${name})`}${jobs > 1 ? `, ${jobs} jobs` : ""}`;
  const track = `${device} · ${user} · stream ${stream}`;
  return stages.flatMap((times, index) =>
    times ? [{ stage: STAGES[index], start: times[0], end: times[0] + times[1], kernel, title, track }] : []);
}

export class Timeline {
  constructor(canvas, choice, detail) {
    Object.assign(this, { canvas, choice, detail, spans: [], bars: [], now: 0 });
    choice.onchange = window.onresize = () => this.draw();
    canvas.onpointermove = ({ offsetX: x, offsetY: y }) => {
      const bar = this.bars.findLast((b) => x > b.left - 2 && x < b.right + 2 && y > b.top && y < b.top + ROW);
      if (bar) detail.textContent = `${bar.title}: ${bar.stage}, ${duration(bar.end - bar.start)}`;
    };
  }

  show(spans, now) {
    Object.assign(this, { spans, now });
    this.draw();
  }

  draw() {
    const { canvas, spans } = this, all = spans.flatMap(barsOf);
    const end = Math.max(...all.map((bar) => bar.end));
    const first = Math.min(...spans.slice(-LATEST_SPANS).flatMap(barsOf).map((bar) => bar.start));
    const seconds = Number(this.choice.value) || end - first || 1e-6;
    this.bars = all.filter((bar) => bar.end > end - seconds);
    const tracks = [...new Set(this.bars.map((bar) => bar.track))];
    tracks.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    if (!canvas.matches(":hover")) {
      this.detail.textContent = all.length
        ? `The latest ${spans.length} runs are known. The last ended ${duration(Math.max(this.now - end, 0))} ago. Point at a bar.`
        : "No job of yours has run yet.";
    }
    const pen = this.clear(tracks.length ? AXIS + ROW * tracks.length : 0);
    const width = canvas.clientWidth - LABELS;
    const x = (time) => LABELS + width * Math.max(1 - (end - time) / seconds, 0);
    this.drawFrame(pen, tracks, width, seconds);
    for (const bar of this.bars) {
      Object.assign(bar, { left: x(bar.start), right: x(bar.end), top: ROW * tracks.indexOf(bar.track) });
      pen.fillStyle = this.colour(bar.stage);
      pen.fillRect(bar.left, bar.top + 2, Math.max(bar.right - bar.left - 0.5, 1), ROW - 4);
      if (bar.stage === "kernel" && pen.measureText(bar.kernel).width + 8 < bar.right - bar.left) {
        pen.fillStyle = this.colour("panel");
        pen.fillText(bar.kernel, bar.left + 4, bar.top + ROW / 2);
      }
    }
  }

  clear(height) {
    const { canvas } = this, styles = getComputedStyle(canvas);
    this.colour = (name) => styles.getPropertyValue(`--${name}`);
    canvas.style.height = `${height}px`;
    Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: height * devicePixelRatio });
    const pen = Object.assign(canvas.getContext("2d"), { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    pen.scale(devicePixelRatio, devicePixelRatio);
    return pen;
  }

  drawFrame(pen, tracks, width, seconds) {
    const bottom = ROW * tracks.length;
    for (let quarter = 0; quarter <= 4; quarter++) {
      const at = LABELS + ((width - 1) * quarter) / 4;
      pen.fillStyle = this.colour("line");
      pen.fillRect(at, 0, 1, bottom);
      Object.assign(pen, { fillStyle: this.colour("quiet"), textAlign: quarter < 4 ? "center" : "right" });
      pen.fillText(quarter < 4 ? `−${duration(seconds * (1 - quarter / 4))}` : "0", at, bottom + AXIS / 2);
    }
    pen.textAlign = "left";
    tracks.forEach((track, row) => pen.fillText(track, 0, ROW * row + ROW / 2, LABELS - 10));
  }
}
