"""Scripts that judge a page as a reader would: can each word be read, and is it in its place?"""

# WCAG's contrast of each visible text with what lies behind it. Returns those below `least`.
FAINT = """(root, least) => {
  const rgba = css => { const [r, g, b, a = 1] = css.match(/[\\d.]+/g).map(Number); return [r, g, b, a] };
  const over = ([r, g, b, a], below) => [r, g, b].map((each, i) => a * each + (1 - a) * below[i]);
  const paper = it => it ? over(rgba(getComputedStyle(it).backgroundColor), paper(it.parentElement)) : [255, 255, 255];
  const linear = c => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const faint = [], walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data.trim(), element = walker.currentNode.parentElement;
    if (!text || !element.checkVisibility() || element.closest(":disabled, .mod-primary")) continue;
    const plot = element.closest(".js-plotly-plot"), look = getComputedStyle(element);
    const behind = paper(plot ? plot.querySelector(".main-svg") : element);
    const ink = over(rgba(plot ? look.fill : look.color), behind);
    const ratio = Math.max(light(ink), light(behind)) / Math.min(light(ink), light(behind));
    if (ratio < least) faint.push(`${text}: ${ratio.toFixed(1)}`);
  }
  return faint;
}"""

# Words of a plot that leave it or lie on each other, and listings that are wider than their frame.
MISPLACED = """root => {
  const found = [];
  for (const plot of root.querySelectorAll(".js-plotly-plot")) {
    const frame = plot.querySelector(".main-svg").getBoundingClientRect();
    const words = [...plot.querySelectorAll("svg text")]
      .filter(it => it.textContent.trim() && !/rotate\\((?!0|-?90)/.test(it.getAttribute("transform")))
      .map(it => [it.textContent, it.getBoundingClientRect()]);
    words.forEach(([text, a], index) => {
      if (a.width && (a.left < frame.left - 1 || a.right > frame.right + 1)) found.push(`${text}: cut off`);
      for (const [other, b] of words.slice(0, index)) {
        const wide = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const high = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (wide > 1 && high > 4) found.push(`${text}: lies on ${other}`);
      }
    });
  }
  for (const listing of root.querySelectorAll(".jp-OutputArea pre")) {
    if (listing.scrollWidth > listing.clientWidth + 1) found.push(`${listing.textContent.slice(0, 40)}: too wide`);
  }
  return found;
}"""

# The most lines that one line of a listing takes.
WRAPS = """root => Math.max(...[...root.querySelectorAll("pre > span[style*=text-indent]")].map(
  line => Math.round(line.offsetHeight / parseFloat(getComputedStyle(line).lineHeight))
))"""
