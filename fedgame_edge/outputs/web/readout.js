// Shows the values of the chart interval that the pointer or the keyboard selects.
"use strict";

let selectedS = null;  // a timestamp, so that the selection survives when the chart advances

function showInterval(selectIndex) {
  const plot = document.getElementById("plot");
  if (!plot) return;
  const readouts = JSON.parse(plot.dataset.readouts);
  const startS = Number(plot.dataset.startS);
  const intervalS = Number(plot.dataset.intervalS);
  const currentIndex = Math.floor(((selectedS ?? Number(plot.dataset.nowS)) - startS) / intervalS);
  const targetIndex = selectIndex ? selectIndex(currentIndex, readouts.length, 3600 / intervalS) : currentIndex;
  const index = Math.max(0, Math.min(readouts.length - 1, Math.floor(targetIndex)));
  if (selectIndex) selectedS = startS + index * intervalS;

  plot.setAttribute("aria-valuenow", index);
  plot.setAttribute("aria-valuetext", readouts[index]);
  document.getElementById("readout").textContent = readouts[index];
  const cursor = document.getElementById("cursor");
  cursor.hidden = selectedS === null;
  cursor.style.left = `${(100 * (index + 0.5)) / readouts.length}%`;
}

const KEY_ACTIONS = {
  ArrowLeft: (currentIndex) => currentIndex - 1,
  ArrowRight: (currentIndex) => currentIndex + 1,
  PageUp: (currentIndex, count, intervalsPerHour) => currentIndex - 6 * intervalsPerHour,
  PageDown: (currentIndex, count, intervalsPerHour) => currentIndex + 6 * intervalsPerHour,
  Home: () => 0,
  End: (currentIndex, count) => count - 1,
};

function handlePointer(event) {
  const box = event.target.closest?.("#plot")?.getBoundingClientRect();
  if (box) showInterval((currentIndex, count) => (count * (event.clientX - box.left)) / box.width);
}

document.addEventListener("pointermove", handlePointer);
document.addEventListener("pointerdown", handlePointer);
document.addEventListener("keydown", (event) => {
  if (event.target.id !== "plot" || !(event.key in KEY_ACTIONS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  showInterval(KEY_ACTIONS[event.key]);
});
document.addEventListener("refreshed", () => showInterval());
showInterval();
